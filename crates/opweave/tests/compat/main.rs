//! Programs written against each release, and the files that it stored.
//!
//! They have to keep passing as they are: add a module for a new release, and edit no old one.

mod v0_1;

mod v0_2;
