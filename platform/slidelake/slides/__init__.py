"""Reading whole-slide images and choosing their patches."""
