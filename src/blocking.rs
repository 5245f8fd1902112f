//! Work that can wait on the disk or take long, kept off Tokio's workers.

use tokio::task::JoinError;

/// Runs `work` on a thread that may wait. It runs to its end even if this future is dropped.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(&mut tokio::task::spawn_blocking(work)).await
}

/// The result of work that is already running. Cancel-safe.
pub async fn joined<T>(work: &mut (impl Future<Output = Result<T, JoinError>> + Unpin)) -> T {
    match work.await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is stopping, and is about to drop this task too.
        Err(_) => std::future::pending().await,
    }
}
