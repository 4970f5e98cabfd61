"""Conversations with loss masks: from a row to messages, to a text with its trained spans, to ids."""
