"""Programs that measure speed or quality, and pass no verdict."""
