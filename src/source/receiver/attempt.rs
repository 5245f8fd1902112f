//! What cuts an attempt to follow the upstream short, and how its failure is logged.

use walrelay_wire::{PgError, SqlState};

use super::plan::Obstacle;
use crate::settings::Settings;
use crate::storage::wal::{Health, Log};

/// Gives `work` up when the log can take no more. A relay that stayed connected without reading
/// would hold up the upstream's shutdown.
pub async fn while_writable<T>(
    log: &Log,
    work: impl Future<Output = Result<T, Obstacle>>,
) -> Result<T, Obstacle> {
    let mut health = log.health();
    let trouble = async {
        loop {
            if let Health::Full(error) | Health::Failed(error) = &*health.borrow_and_update() {
                return PgError::from(error.clone());
            }
            // The sender is the log's, which outlives this.
            let _ = health.changed().await;
        }
    };
    tokio::select! {
        biased;
        error = trouble => Err(Obstacle::Passing(error)),
        outcome = work => outcome,
    }
}

/// Bounds an exchange of commands by `wal_receiver_timeout`.
pub async fn in_time<T>(
    settings: &Settings,
    exchange: impl Future<Output = Result<T, Obstacle>>,
) -> Result<T, Obstacle> {
    let Some(limit) = settings.wal_receiver_timeout else {
        return exchange.await;
    };
    let message = "the upstream did not answer within wal_receiver_timeout";
    (tokio::time::timeout(limit, exchange).await)
        .unwrap_or_else(|_| Err(PgError::new(SqlState::CONNECTION_FAILURE, message).into()))
}

/// Logs an obstacle once, however many attempts run into it.
#[derive(Default)]
pub struct Complaints(Option<Obstacle>);

impl Complaints {
    pub fn log(&mut self, obstacle: &Obstacle) {
        match obstacle {
            _ if self.0.as_ref() == Some(obstacle) => {}
            Obstacle::Passing(error) => tracing::warn!("not following the upstream: {error}"),
            Obstacle::Refusal(error) => tracing::error!("cannot follow the upstream: {error}"),
        }
        self.0 = Some(obstacle.clone());
    }
}
