"""Plan and run the sweeps that sweep.sh lists."""
