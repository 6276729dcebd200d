"""What every decoder shares: each row's position, and the draw of the next token."""
