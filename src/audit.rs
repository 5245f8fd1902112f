//! The audit trail: lines in the server's log that say who changed what, and from where.
//!
//! They are written whatever `log_min_messages` is, and their message begins with `audit: `, which
//! no other does. What a client chose, such as a name, goes in a field and never in the message, so
//! that it is quoted and cannot pass for anything else.
//!
//! A change is logged where it takes effect, with no wait between the two. Otherwise a client could
//! cancel its command there, and leave no trace.

/// What tells these events from others.
pub const TARGET: &str = "walrelay::audit";

/// Logs what a [`Backend`](crate::backend::Backend) has done, or with `None` the server itself. The
/// fields after the message are written as for `tracing::info!`.
macro_rules! audit {
    ($backend:expr, $message:literal $(, $($field:tt)+)?) => {{
        let backend: Option<&$crate::backend::Backend> = $backend;
        let client = backend.map(|backend| &backend.client);
        tracing::event!(
            target: $crate::audit::TARGET,
            parent: None,
            tracing::Level::INFO,
            {
                pid = backend.map(|backend| backend.pid.0),
                user = client.map(|client| client.user.as_str()),
                client = client.map(|client| tracing::field::display(client.address)),
                database = client.and_then(|client| client.database.as_deref()),
                application = backend.map(|backend| backend.application_name.lock().clone()),
                $($($field)+)?
            },
            "audit: {}",
            $message
        )
    }};
}

pub(crate) use audit;
