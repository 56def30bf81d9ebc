"""What commit 4b9f407 wrote and computed. make.py tells how it was recorded."""
