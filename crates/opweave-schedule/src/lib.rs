//! Turns a graph into a plan that cannot deadlock, and checks any schedule.
