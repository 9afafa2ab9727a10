//! Draws a plan or a run as text, SVG or a trace.
