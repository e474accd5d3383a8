"""From files to records, conversations, tokens and the samples of each step."""
