"""What is known of other programs: where they keep secrets, toolchains and settings, and what they run."""
