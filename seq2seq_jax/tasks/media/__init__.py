"""What the audio and image tasks share. Their outputs are text, so they build on `tasks.text`."""
