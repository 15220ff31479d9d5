//! What release 0.1.0 promised, which every later release keeps.

mod api;
mod command;
