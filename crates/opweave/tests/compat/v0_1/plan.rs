//! Planning, named schedules and pictures.
