"""Each module is one scaling row: `run(folder)` measures it and returns Markdown."""
