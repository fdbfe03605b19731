"""Captioning and classification of images, videos and feature arrays."""
