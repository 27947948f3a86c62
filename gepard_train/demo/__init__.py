"""What only the demo needs: its phrases, its synthetic speakers and its final measurement."""
