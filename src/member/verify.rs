//! A full check of a member.
