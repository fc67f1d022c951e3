"""What every Triton kernel uses: launching, tile sizes, arithmetic, atomic sums and transposes."""
