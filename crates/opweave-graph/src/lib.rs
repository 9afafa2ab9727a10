//! Graphs of actors' tasks, and the graph file.
