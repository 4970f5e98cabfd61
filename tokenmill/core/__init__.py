"""What every layer needs: errors, settings, counts, columns and the console. It imports nothing else of ours."""
