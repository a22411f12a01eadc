"""The product as a user meets it: installed, through the README's commands, and in the examples."""
