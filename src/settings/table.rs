//! The table of server settings. To add one, add a row here and to `docs/settings.md`.

use std::path::PathBuf;
use std::time::Duration;

use super::archive_url::{ArchiveUrl, Bucket};
use super::kinds::{
    Boolean, Choice, Count, Directories, FileMode, FilePath, Kind, LogFormat, LogLevel,
    OptionalSlotName, Or, SegmentBytes, Size, Standbys, SynchronousCommit, Time, Word,
};
use super::restore_command::ShellCommand;
use super::standby_slots::SlotQuorum;
use super::units::{BLOCKS, KB, MAX, MB, MICROSECONDS, MS, SECONDS};
use super::{RestoreCommand, Scope, Setting, StandbyNames, StandbySlots};

macro_rules! settings {
    ($($(#[doc = $doc:literal])+ $name:ident: $type:ty = $default:literal, $scope:ident, $kind:expr;)*) => {
        /// The value of every server setting. Sizes are in bytes, and `None` means off or no limit.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $($(#[doc = $doc])+ pub $name: $type,)*
        }

        impl Default for Settings {
            fn default() -> Settings {
                Settings {
                    $($name: $kind.parse($default).expect("a default is valid"),)*
                }
            }
        }

        pub static SETTINGS: &[Setting] = &[$(Setting {
            name: stringify!($name),
            default: $default,
            scope: Scope::$scope,
            description: concat!($($doc),+),
            unit: || $kind.unit(),
            vartype: || $kind.vartype(),
            parse: |settings, text| $kind.parse(text).map(|value| settings.$name = value),
            show: |settings| $kind.show(&settings.$name),
            copy: |to, from| to.$name.clone_from(&from.$name),
        },)*];
    };
}

settings! {
    /// The most SQL connections at once. Admins get 8 more, in the database walrelay.
    max_connections: usize = "2000", Reload, Count(1, 262_143);
    /// The most replication connections at once.
    max_wal_senders: usize = "5000", Reload, Count(0, 262_143);
    /// The most replication slots.
    max_replication_slots: usize = "5000", Reload, Count(0, 262_143);
    /// The largest protocol message that a client may send.
    max_message_size: u64 = "256MB", Reload, Size(KB, 64, 1 << 20);
    /// How long a client may take to log in.
    authentication_timeout: Duration = "1min", Reload, Time(SECONDS, 1, 600);
    /// How long a shutdown waits for consumers to acknowledge what remains.
    shutdown_timeout: Duration = "5s", Reload, Time(MS, 0, MAX);
    /// Threads that serve connections. 0 lets walrelay choose.
    worker_threads: Option<usize> = "0", Start, Or("0", Count(0, 1024));

    /// The file of users and their rights.
    users_file: Option<PathBuf> = "", Reload, Or("", FilePath);
    /// The file of rules on who may connect from where, in the syntax of pg_hba.conf.
    hba_file: Option<PathBuf> = "", Reload, Or("", FilePath);
    /// The maps that those rules name, in the syntax of pg_ident.conf.
    ident_file: Option<PathBuf> = "", Reload, Or("", FilePath);
    /// The server's certificate chain, in PEM.
    ssl_cert_file: Option<PathBuf> = "", Reload, Or("", FilePath);
    /// The certificate's private key, in PEM.
    ssl_key_file: Option<PathBuf> = "", Reload, Or("", FilePath);
    /// The authorities that issue clients' certificates, in PEM.
    ssl_ca_file: Option<PathBuf> = "", Reload, Or("", FilePath);
    /// Refuse TCP clients that do not use TLS.
    ssl_required: bool = "off", Reload, Boolean;
    /// The directories in which the server also listens on a Unix socket.
    unix_socket_directories: Vec<PathBuf> = "", Start, Directories;
    /// The group that owns those sockets. Empty leaves it the server's.
    unix_socket_group: Option<String> = "", Start, Or("", Word);
    /// The permissions of those sockets.
    unix_socket_permissions: u32 = "0777", Start, FileMode;

    /// What a commit waits for before it is answered.
    synchronous_commit: SynchronousCommit = "on", Session, Choice(SynchronousCommit::NAMES);
    /// How long WAL that nobody waits for may stay unflushed.
    wal_writer_delay: Duration = "200ms", Reload, Time(MS, 1, 10_000);
    /// How much unflushed WAL starts a flush sooner than that.
    wal_writer_flush_after: u64 = "1MB", Reload, Size(BLOCKS, 0, MAX);
    /// How much WAL may wait to be written before writers are held back.
    wal_buffers: u64 = "16MB", Start, Size(BLOCKS, 4, 262_143);
    /// How much recent WAL is kept in memory for all senders.
    wal_tail_size: u64 = "32MB", Start, Size(KB, 0, MAX);
    /// The size of a WAL segment, when a primary's data directory is created.
    wal_segment_size: u64 = "16MB", Start, SegmentBytes;

    /// How much of the newest WAL is kept, unless the disk is full.
    max_wal_size: u64 = "1GB", Reload, Size(MB, 2, MAX);
    /// How much WAL is kept for consumers without a slot.
    wal_keep_size: u64 = "0", Reload, Size(MB, 0, MAX);
    /// How much WAL a slot may hold before it is invalidated. -1 is no limit.
    max_slot_wal_keep_size: Option<u64> = "-1", Reload, Or("-1", Size(MB, -1, MAX));
    /// How much change log a logical slot may hold before it is invalidated. -1 is no limit.
    max_slot_changelog_size: Option<u64> = "-1", Reload, Or("-1", Size(MB, -1, MAX));
    /// The least free space on the disk, below which the slot that holds most is invalidated. 0 is off.
    min_free_space: u64 = "0", Reload, Size(MB, 0, MAX);
    /// How long changes that no slot needs are kept, so that slots can go back. 0 keeps none.
    changelog_keep_time: Duration = "1d", Reload, Time(SECONDS, 0, MAX);
    /// The most change log that is kept for that, in all databases together.
    changelog_keep_size: u64 = "1GB", Reload, Size(MB, 0, MAX);
    /// How long a slot may go unused before it is invalidated. 0 is no limit.
    idle_replication_slot_timeout: Option<Duration> = "0", Reload, Or("0", Time(SECONDS, 0, MAX));
    /// The longest time between checkpoints, which save slots and remove what nothing needs.
    checkpoint_timeout: Duration = "5min", Reload, Time(SECONDS, 1, 86_400);

    /// How long a consumer may be silent before it is disconnected. 0 is no limit.
    wal_sender_timeout: Option<Duration> = "1min", Session, Or("0", Time(MS, 0, MAX));
    /// How much memory open transactions may take in the decoder before they spill to disk.
    logical_decoding_work_mem: u64 = "64MB", Reload, Size(KB, 64, MAX);
    /// How much memory large output may take while logical readers have yet to read it.
    max_logical_output_memory: u64 = "512MB", Reload, Size(MB, 4, MAX);
    /// The consumers that must acknowledge a commit, and how many of them.
    synchronous_standby_names: Option<StandbyNames> = "", Reload, Or("", Standbys);
    /// Physical slots that must have the WAL before logical consumers get its changes: a list, or ANY n (list).
    synchronized_standby_slots: StandbySlots = "", Reload, SlotQuorum;
    /// Make other physical consumers wait for those slots too.
    hold_back_physical_consumers: bool = "off", Reload, Boolean;

    /// The physical slot that a relay holds on its upstream. Empty lets it pick a free name, and keep that.
    primary_slot_name: String = "", Start, OptionalSlotName;
    /// How long a relay lets WAL gather after a flush, before the next. 0 flushes at once.
    commit_delay: Duration = "0", Reload, Time(MICROSECONDS, 0, 100_000);
    /// How long the upstream may be silent before a relay reconnects. 0 is no limit.
    wal_receiver_timeout: Option<Duration> = "1min", Reload, Or("0", Time(MS, 0, MAX));
    /// The longest time between a relay's reports to its upstream. 0 reports only progress.
    wal_receiver_status_interval: Option<Duration> = "10s", Reload, Or("0", Time(SECONDS, 0, MAX / 1000));
    /// The longest pause between a relay's attempts to reach its upstream.
    wal_retrieve_retry_interval: Duration = "5s", Reload, Time(MS, 1, MAX);
    /// A shell command that fetches WAL which the upstream has removed. ALTER SYSTEM cannot set it.
    restore_command: Option<RestoreCommand> = "", Reload, Or("", ShellCommand);
    /// How long a command that needs the upstream waits while that is away. 0 fails at once.
    upstream_wait_timeout: Duration = "1min", Reload, Time(MS, 0, MAX);
    /// Refuse logins to the upstream's databases while the upstream is away.
    upstream_required_for_login: bool = "off", Reload, Boolean;
    /// Pass the oldest xmin of a relay's standbys on to its upstream.
    hot_standby_feedback: bool = "on", Reload, Boolean;

    /// The archive in an object store, as s3://BUCKET/PREFIX.
    archive_url: Option<ArchiveUrl> = "", Start, Or("", Bucket);
    /// The longest time that data stays unarchived while the store works.
    archive_timeout: Duration = "1min", Reload, Time(SECONDS, 1, 86_400);
    /// How long WAL and changes that no slot needs stay in the archive.
    archive_keep_time: Duration = "7d", Reload, Time(SECONDS, 0, MAX);
    /// How much unarchived WAL the upstream keeps for a restore. -1 is no limit.
    archive_upstream_keep_size: Option<u64> = "4GB", Reload, Or("-1", Size(MB, -1, MAX));
    /// Without keys in AWS_* variables, ask the machine's or container's credential service.
    archive_instance_credentials: bool = "off", Start, Boolean;

    /// The least severe messages that are logged.
    log_min_messages: LogLevel = "info", Reload, Choice(LogLevel::NAMES);
    /// Whether log lines are text or JSON.
    log_format: LogFormat = "text", Start, Choice(LogFormat::NAMES);
    /// Add each login to the audit trail.
    log_connections: bool = "off", Reload, Boolean;
    /// Add the end of each session to the audit trail.
    log_disconnections: bool = "off", Reload, Boolean;
}
