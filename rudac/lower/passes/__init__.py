"""The passes and analyses that serve every target. A pass changes a program in place, and leaves it valid."""
