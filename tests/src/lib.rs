//! End-to-end tests, and the harness that starts their servers.
