"""What users declare: decorated functions and structs, their source, and their annotations."""
