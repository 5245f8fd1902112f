//! What other modules can ask of the decoder's thread.
//!
//! Requests run in the order in which they arrive, each between two steps, and run to their end
//! even if the caller is cancelled. If one fails, the decoder recovers from its checkpoint.

use foldhash::{HashMap, HashSet};
use tokio::sync::oneshot;
use walrelay_wire::{Lsn, Oid, PgError, PgResult, Xid};

use super::{Command, Coverage, Decoder, Engine, Frontier, Seeded, Work, interrupted};
use crate::capture::catalog::Warnings;

impl Decoder {
    /// Which of a database's changes are in its change log. `None` if it is not decoded.
    pub async fn coverage(&self, database: Oid) -> PgResult<Option<Coverage>> {
        self.run(move |engine| Ok(engine.coverage(database))).await
    }

    /// What would stop a slot of this database. Decoding goes on between portions of the tables.
    pub async fn warnings(&self, database: Oid, mut warnings: Warnings) -> PgResult<Vec<PgError>> {
        loop {
            let portion = self.run(move |engine| {
                engine.add_warnings(database, &mut warnings);
                Ok(warnings)
            });
            warnings = portion.await?;
            if warnings.next.is_none() {
                return Ok(warnings.found);
            }
        }
    }

    /// The databases whose tables DDL may have changed since the last call.
    pub async fn take_redefined(&self) -> PgResult<Vec<Oid>> {
        self.run(|engine| Ok(engine.take_redefined())).await
    }

    /// Starts decoding a primary's database.
    pub async fn capture(&self, database: Oid) -> PgResult<()> {
        self.run(move |engine| engine.capture(database)).await
    }

    /// Starts decoding a relay's database, unless the decoder has recovered since `epoch`. The
    /// request owns `guard` until it has run, so a caller that is cancelled does not free it early.
    pub async fn capture_seeded<T: Send + 'static>(
        &self,
        seeded: Seeded,
        epoch: u64,
        guard: T,
    ) -> PgResult<T> {
        let view = self.view();
        let captured = self.run(move |engine| {
            // Recovery has removed the seed's files, and a fork may have undone what it saw.
            if view.borrow().epoch != epoch {
                return Ok(Err(interrupted()));
            }
            Ok(engine.capture_seeded(seeded)?.map(|()| guard))
        });
        captured.await?
    }

    /// [`Engine::complete`], unless the decoder has recovered since `epoch`. Returns the database's
    /// coverage either way.
    pub async fn complete(
        &self,
        database: Oid,
        ended: Lsn,
        epoch: u64,
    ) -> PgResult<Option<Coverage>> {
        let view = self.view();
        let completed = self.run(move |engine| {
            if view.borrow().epoch == epoch {
                engine.complete(database, ended)?;
            }
            Ok(engine.coverage(database))
        });
        completed.await
    }

    /// See [`Engine::not_open`].
    pub async fn not_open(&self, xids: HashSet<Xid>) -> PgResult<HashSet<Xid>> {
        self.run(|engine| engine.not_open(xids)).await
    }

    /// [`Engine::retain`]. The decoder's thread calls `needs`, so that no database is captured
    /// between the listing of the slots and the dropping of the databases that have none.
    pub async fn retain(
        &self,
        needs: impl FnOnce() -> HashMap<Oid, Lsn> + Send + 'static,
    ) -> PgResult<()> {
        self.run(|engine| engine.retain(&needs())).await
    }

    /// See [`Engine::make_room`].
    pub async fn make_room(&self) -> PgResult<()> {
        let made = self.run(|engine| engine.make_room().map(|()| engine.oldest_open()));
        let oldest_open = made.await?;
        *self.published.oldest_open.lock() = oldest_open;
        Ok(())
    }

    /// Makes all that is decoded durable.
    pub async fn checkpoint(&self) -> PgResult<()> {
        self.run(Engine::checkpoint).await
    }

    /// Runs `work` while none of the decoder's files changes.
    pub async fn at_rest<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> PgResult<T> {
        self.run(|_| Ok(work())).await
    }

    /// How far the decoder has been. Every later step obeys a limit that was set before this call.
    pub async fn frontier(&self) -> PgResult<Frontier> {
        self.run(|engine| Ok(engine.frontier())).await
    }

    /// Makes a last checkpoint and ends the thread.
    pub async fn stop(&self) {
        let (done, stopped) = oneshot::channel();
        // Both fail once the thread has ended, which is what this waits for.
        let _ = self.commands.send(Command::Stop(done)).await;
        let _ = stopped.await;
    }

    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Engine) -> PgResult<T> + Send + 'static,
    ) -> PgResult<T> {
        let (reply, answer) = oneshot::channel();
        let work: Work = Box::new(move |engine, published| {
            let result = work(engine);
            let outcome = result.as_ref().map(drop).map_err(PgError::clone);
            if outcome.is_ok() {
                published.follow(engine);
            }
            // The caller may have been cancelled.
            let _ = reply.send(result);
            outcome
        });
        // A command that is not run drops `reply`, which ends the wait below.
        let _ = self.commands.send(Command::Run(work)).await;
        answer
            .await
            .unwrap_or_else(|_| Err(self.failure().unwrap_or_else(interrupted)))
    }
}
