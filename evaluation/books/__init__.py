"""The size of tricore-books, and its scores beside other models."""
