"""Text as tokens: from tables, chats and folders of text files."""
