//! Carries one test's connections to the API server, and breaks them on request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// Only a request that holds a Job is this long.
const JOB_BYTES: usize = 2500;

#[derive(Clone, Copy, Default)]
struct Line {
    down: bool,
    holds: bool,
}

pub(crate) struct Relay {
    pub(crate) port: u16,
    line: watch::Sender<Line>,
    lose_answer: Arc<AtomicBool>,
}

impl Relay {
    pub(crate) async fn to(server: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (line, state) = watch::channel(Line::default());
        let lose_answer = Arc::new(AtomicBool::new(false));
        let lose = Arc::clone(&lose_answer);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, server, state.clone(), Arc::clone(&lose)));
            }
        });
        Self {
            port,
            line,
            lose_answer,
        }
    }

    /// While it is down, every connection is closed.
    pub(crate) fn set_down(&self, down: bool) {
        self.line.send_modify(|line| line.down = down);
    }

    /// Lets through the requests that wait now. If it `holds`, later ones wait for the next call.
    pub(crate) fn set_holding(&self, holds: bool) {
        self.line.send_modify(|line| line.holds = holds);
    }

    /// Lets the next request to create a Job through, and closes its connection on the answer.
    pub(crate) fn lose_next_answer(&self) {
        self.lose_answer.store(true, Ordering::SeqCst);
    }

    pub(crate) fn has_lost_answer(&self) -> bool {
        !self.lose_answer.load(Ordering::SeqCst)
    }
}

async fn carry(
    mut client: TcpStream,
    server: u16,
    mut line: watch::Receiver<Line>,
    lose: Arc<AtomicBool>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", server)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut request, mut answer) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let mut losing = false;
    while !line.borrow_and_update().down {
        tokio::select! {
            count = client.read(&mut request) => {
                let count @ 1.. = count? else { break };
                if line.borrow_and_update().holds && line.changed().await.is_err() {
                    break;
                }
                losing |= count > JOB_BYTES && lose.swap(false, Ordering::SeqCst);
                server.write_all(&request[..count]).await?;
            }
            count = server.read(&mut answer) => {
                let (count @ 1.., false) = (count?, losing) else { break };
                client.write_all(&answer[..count]).await?;
            }
            changed = line.changed() => if changed.is_err() { break },
        }
    }
    Ok(())
}
