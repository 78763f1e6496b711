"""What scoring a long text and running many streams cost."""
