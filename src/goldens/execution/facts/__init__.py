"""What each rule needs to know, computed once at recording."""
