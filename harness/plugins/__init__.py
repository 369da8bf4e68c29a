"""What `harness.Trainer` adds to Lightning's. Each part undoes itself in teardown."""
