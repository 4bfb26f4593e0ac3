"""Reading what users bring: images, video, text, chats and checkpoints."""
