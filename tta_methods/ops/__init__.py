"""Building blocks for methods: losses, augmentations, masks, adapters and moving averages."""
