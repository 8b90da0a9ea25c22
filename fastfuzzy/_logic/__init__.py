"""What each connective and aggregator means, in the ops of a program."""
