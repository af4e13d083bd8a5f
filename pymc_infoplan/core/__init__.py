"""What every other package uses: runs, labels, files, resampling and progress bars."""
