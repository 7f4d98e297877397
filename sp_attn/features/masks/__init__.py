"""From each way in which users describe a mask to its stripes."""
