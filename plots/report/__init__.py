"""The coursework: a captioned figure per question, the PDF report and the bundle."""
