"""From files to splits, stored images and augmented batches."""
