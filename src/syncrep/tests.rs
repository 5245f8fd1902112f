use std::pin::pin;
use std::time::Duration;

use SynchronousCommit::{Local, On, RemoteApply, RemoteWrite};
use futures::FutureExt;

use super::*;

fn start(names: &str) -> (SyncRep, SharedSettings, Stats) {
    let (settings, stats) = (SharedSettings::default(), Stats::default());
    settings.change("synchronous_standby_names", names);
    let syncrep = SyncRep::start(settings.clone(), stats.clone());
    (syncrep, settings, stats)
}

fn streaming(syncrep: &SyncRep, pid: i32, name: &str, flush: u64) -> Standby {
    let standby = syncrep.join(Pid(pid), name);
    standby.set_streaming();
    standby.report(Lsn(flush), Lsn(flush), Lsn(flush));
    standby
}

/// Lets the waker run, then says whether such a commit would be answered.
async fn passes(syncrep: &SyncRep, lsn: u64, level: SynchronousCommit) -> bool {
    tokio::task::yield_now().await;
    syncrep.wait(Lsn(lsn), level).now_or_never().is_some()
}

#[tokio::test]
async fn each_level_waits_for_its_own_position() {
    let (syncrep, ..) = start("a");
    let standby = syncrep.join(Pid(1), "a");
    standby.report(Lsn(30), Lsn(20), Lsn(10));
    assert!(!passes(&syncrep, 1, On).await, "it has not caught up");
    standby.set_streaming();
    for (level, position) in [(RemoteWrite, 30), (On, 20), (RemoteApply, 10)] {
        assert!(passes(&syncrep, position, level).await);
        assert!(!passes(&syncrep, position + 1, level).await);
    }
    assert!(passes(&syncrep, 99, Local).await);
    assert_eq!(syncrep.waiting(), 0, "abandoned waits leave the queue");
}

#[tokio::test]
async fn the_next_in_priority_takes_over() {
    let (syncrep, ..) = start("1 (a, b)");
    let a = streaming(&syncrep, 2, "a", 10);
    let b = streaming(&syncrep, 1, "b", 20);
    assert!(!passes(&syncrep, 20, On).await);
    assert_eq!(syncrep.states()[&Pid(2)], (1, SyncState::Sync));
    assert_eq!(syncrep.states()[&Pid(1)], (2, SyncState::Potential));
    drop(a);
    assert!(passes(&syncrep, 20, On).await);
    syncrep.rewind(Lsn(15));
    assert_eq!(syncrep.quorum(), Quorum::Reached([Lsn(15); 3].into()));
    drop(b);
    assert_eq!(syncrep.quorum(), Quorum::Missing);
}

#[tokio::test]
async fn an_unlisted_sender_never_wakes_the_waker_until_a_reload_lists_it() {
    let (syncrep, settings, stats) = start("a");
    let _other = streaming(&syncrep, 1, "other", 10);
    assert!(!passes(&syncrep, 10, On).await);
    assert_eq!(stats.syncrep.waker_wakeups.get(), 0);
    settings.change("synchronous_standby_names", "ANY 1 (*)");
    assert!(passes(&syncrep, 10, On).await);
}

#[tokio::test]
async fn emptying_the_setting_frees_present_waiters_only() {
    let (syncrep, settings, _) = start("a");
    let mut wait = pin!(syncrep.wait(Lsn(10), On));
    assert!(wait.as_mut().now_or_never().is_none());
    settings.change("synchronous_standby_names", "");
    assert!(!syncrep.is_required());
    settings.change("synchronous_standby_names", "a");
    assert!(!passes(&syncrep, 5, On).await);
    assert!(wait.now_or_never().is_some());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn no_committer_is_lost_or_released_early() {
    let (syncrep, ..) = start("ANY 2 (a, b)");
    let end = watch::Sender::new(1);
    let acknowledged = [1, 2].map(|_| Arc::new(AtomicU64::new(0)));
    for (pid, name, acknowledged) in [(1, "a", &acknowledged[0]), (2, "b", &acknowledged[1])] {
        let standby = streaming(&syncrep, pid, name, 1);
        let (mut end, acknowledged) = (end.subscribe(), acknowledged.clone());
        tokio::spawn(async move {
            while end.changed().await.is_ok() {
                let lsn = *end.borrow_and_update();
                acknowledged.store(lsn, Ordering::SeqCst);
                standby.report(Lsn(lsn), Lsn(lsn), Lsn(lsn));
            }
        });
    }
    let committers = (0..64).map(|_| {
        let (syncrep, end, acknowledged) = (syncrep.clone(), end.clone(), acknowledged.clone());
        tokio::spawn(async move {
            for _ in 0..200 {
                let mut lsn = 0;
                end.send_modify(|end| (*end, lsn) = (*end + 1, *end + 1));
                syncrep.wait(Lsn(lsn), On).await;
                assert!(acknowledged.iter().all(|a| a.load(Ordering::SeqCst) >= lsn));
            }
        })
    });
    let all = futures::future::try_join_all(committers);
    let finished = tokio::time::timeout(Duration::from_secs(120), all).await;
    finished.expect("a wake-up was lost").unwrap();
    assert_eq!(syncrep.waiting(), 0);
}
