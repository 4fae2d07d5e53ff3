//! The kinds of sandbox: a [`folder`], a [`container`] and a [`machine`]. Other crates name a kind only to choose which to create.
//!
//! Each kind implements [`Backend`](belay_history::sandbox::Backend), to be saved and rewound, and
//! [`Runner`](program::Runner), to run programs. [`kinds`] lists them, and makes the right one from a stored spec.

#![cfg_attr(
    not(machines),
    allow(
        dead_code,
        unreachable_pub,
        reason = "what serves a running sandbox has no caller where none runs"
    )
)]

pub mod container;
pub mod create;
pub mod folder;
pub mod info;
pub mod kinds;
pub mod machine;
pub mod network_rules;
pub mod output;
pub mod program;
pub mod secrets;
pub mod settings;
pub mod stream;
pub mod supervised;
pub mod tar_stream;
