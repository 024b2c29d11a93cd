#let data = json(bytes(sys.inputs.data))
#set document(title: data.title, author: data.author)
#set page(paper: "a4", margin: 2cm, numbering: "1")
#set text(size: 10pt)
#set table(stroke: none, align: left, inset: (x: 6pt, y: 3.5pt))
#show figure.caption: it => align(left, text(size: 9pt, it))
#show link: underline
// A box never breaks, so a flag stays on one line with its numbers.
#show regex("--[a-z][a-z0-9-]*( -?[0-9][0-9.e-]*)*"): box

#let ruled-table(headings, cells) = align(center, table(
  columns: headings.len(),
  table.header(table.hline(stroke: 0.6pt), ..headings.map(strong), table.hline(stroke: 0.3pt)),
  ..cells,
  table.hline(stroke: 0.6pt),
))

// A node of the syntax tree from markdown.py.
#let render-node(node) = {
  let kind = node.type
  if kind == "table" {
    let rows = node.children.map(part => part.children).flatten().map(row => row.children.map(render-node))
    return ruled-table(rows.first(), rows.slice(1).flatten())
  }
  let children = node.children.map(render-node)
  let body = [#children.join()]
  if kind == "text" [#node.text]
  else if kind == "softbreak" [ ]
  else if kind == "hardbreak" { linebreak() }
  else if kind == "paragraph" { parbreak() + body + parbreak() }
  else if kind == "heading" { heading(level: calc.max(2, int(node.tag.slice(1))), body) }
  else if kind == "strong" { strong(body) }
  else if kind == "em" { emph(body) }
  else if kind == "s" { strike(body) }
  else if kind == "link" and node.attributes.href != "" { link(node.attributes.href, body) }
  else if kind == "code_inline" { raw(node.text) }
  else if kind in ("fence", "code_block") { raw(node.text.trim("\n", at: end), block: true) }
  else if kind == "blockquote" { quote(block: true, body) }
  else if kind == "bullet_list" { list(..children) }
  else if kind == "ordered_list" { enum(start: node.attributes.at("start", default: 1), ..children) }
  else if kind == "hr" { line(length: 100%, stroke: 0.3pt) }
  else if kind == "math_inline" { box(baseline: node.depth * 1pt, image(node.file, alt: node.text)) }
  else if kind.starts-with("math_") { align(center, image(node.file, alt: node.text)) }
  else if kind == "image" { figure(image(node.file), caption: if children.len() > 0 { body }) }
  else { body }
}

#let render-markdown(nodes) = nodes.map(render-node).join()

#let render-caption(item) = {
  if item.user_caption.len() == 0 {
    item.caption
  } else {
    // The first paragraph continues the line of "Figure 1:".
    let (first, ..rest) = item.user_caption
    render-markdown((if first.type == "paragraph" { first.children } else { (first,) }) + rest)
  }
  [ #item.flags_note]
}

#let render-cell(lines) = {
  lines.first()
  for line in lines.slice(1) {
    linebreak()
    text(size: 8pt, fill: luma(30%), line)
  }
}

#let render-scores(item) = {
  set text(size: 9pt)
  set par(leading: 0.45em)
  let cells = item.rows.map(row => row.map(lines => table.cell(breakable: false, render-cell(lines))))
  ruled-table(item.headings, cells.flatten())
}

#align(center, text(size: 16pt, weight: "bold", data.title))
#if data.author != "" { align(center, text(size: 12pt, data.author)) }

A line is the mean over n seeds, and its band runs from the lowest seed to the highest. In a table, each seed's value is
under the mean, and a training return is the mean of the last 100 episodes. Brackets hold 95% confidence intervals over
seeds: Student's for a mean, and Welch's for a difference, which is statistically significant if the interval does not include zero.

#render-markdown(data.introduction)

#for section in data.sections {
  heading(section.title)
  for item in section.figures {
    // A table starts on its figure's page. Only a long one may continue on the next.
    let picture = image(item.file, width: item.width * 100%)
    block(sticky: true, width: 100%, figure(picture, caption: render-caption(item)))
    let scores = render-scores(item)
    layout(size => block(breakable: measure(scores, width: size.width).height > 8cm, width: 100%, scores))
  }
  render-markdown(section.text)
}
