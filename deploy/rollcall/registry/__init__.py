"""What is known of images and models elsewhere: references, look-ups and the lock file."""
