"""The one copier: fill empty arrays from anything that is read by box, within a budget."""
