//! The streaming replication protocol: its commands, and the messages inside CopyData.

mod command;
mod lexer;
mod limits;
mod stream;

pub use command::{Command, CreateSlot, PluginOption, SlotRequest, SnapshotAction};
pub use limits::check_options;
pub use stream::{
    Feedback, HotStandbyFeedback, Keepalive, StatusUpdate, Streamed, XLOG_DATA_HEADER_LEN,
    xlog_data_header,
};
