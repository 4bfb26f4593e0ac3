"""The Gradio demo. Needs the `demo` extra."""
