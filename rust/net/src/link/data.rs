//! Plain TCP round the ring, for the sums of a tensor split of CPUs.
//!
//! Such ranks exchange activations twice a layer. zenoh and MLX's ring both pass each exchange
//! through several threads, which need the cores that the kernels use. Here the calling thread does
//! it all. As in MLX's ring, whose port this takes, nothing is authenticated or encrypted.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use super::LEASE;
use crate::error::{Error, Result};

/// How long an exchange polls before it sleeps. Ranks that decode are seldom further apart, and
/// waking costs as much as the exchange.
const SPIN_TIME: Duration = Duration::from_millis(1);

pub struct DataListener(TcpListener);

impl DataListener {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind(address);
        listener.map(Self).map_err(|cause| Error::binding("ring", address.port(), &cause))
    }

    /// Call once every rank listens. The first connection is taken as the previous rank's.
    pub fn connect(self, next: SocketAddr, deadline: Duration) -> Result<DataRing> {
        let connect = || -> io::Result<DataRing> {
            let to_next = TcpStream::connect_timeout(&next, deadline)?;
            wait_for_any(&mut [interest(&self.0, libc::POLLIN)], deadline)?;
            self.0.set_nonblocking(true)?;
            let (from_previous, _) = self.0.accept()?;
            to_next.set_nodelay(true)?;
            to_next.set_nonblocking(true)?;
            from_previous.set_nonblocking(true)?;
            Ok(DataRing { to_next, from_previous })
        };
        connect().map_err(|error| {
            Error::Link(format!("cannot connect for sums to {next} and the rank before: {error}"))
        })
    }
}

pub struct DataRing {
    to_next: TcpStream,
    from_previous: TcpStream,
}

impl DataRing {
    /// Sends `outgoing` to the next rank while it fills `incoming` from the previous one, which must
    /// give the same `tag`. A failure closes the ring, so the other ranks fail too.
    pub fn exchange(&self, tag: u64, outgoing: &[u8], incoming: &mut [u8]) -> Result<()> {
        self.transfer(tag, outgoing, incoming).map_err(|error| {
            for socket in [&self.to_next, &self.from_previous] {
                // It may be closed already.
                socket.shutdown(Shutdown::Both).ok();
            }
            Error::Link(format!("a sum over the ranks failed: {error}"))
        })
    }

    fn transfer(&self, tag: u64, outgoing: &[u8], incoming: &mut [u8]) -> io::Result<()> {
        let header = |length: usize| (u128::from(tag) << 64 | length as u128).to_le_bytes();
        let (own_header, expected_header) = (header(outgoing.len()), header(incoming.len()));
        let mut found_header = [0; 16];
        let mut unsent = &mut [IoSlice::new(&own_header), IoSlice::new(outgoing)][..];
        let mut num_received = 0;
        let num_expected = found_header.len() + incoming.len();
        let mut last_progress = Instant::now();
        while !unsent.is_empty() || num_received < num_expected {
            let (mut sent, mut received) = (0, 0);
            if !unsent.is_empty() {
                sent = bytes_moved((&self.to_next).write_vectored(unsent))?;
                IoSlice::advance_slices(&mut unsent, sent);
            }
            if num_received < num_expected {
                let mut parts = [IoSliceMut::new(&mut found_header), IoSliceMut::new(incoming)];
                let mut unfilled = &mut parts[..];
                IoSliceMut::advance_slices(&mut unfilled, num_received);
                received = bytes_moved((&self.from_previous).read_vectored(unfilled))?;
                num_received += received;
                if num_received >= found_header.len() && found_header != expected_header {
                    return Err(io::Error::other("the rank before is in another sum"));
                }
            }
            if sent + received > 0 {
                last_progress = Instant::now();
            } else if last_progress.elapsed() < SPIN_TIME {
                thread::yield_now();
            } else {
                self.sleep(!unsent.is_empty(), num_received < num_expected)?;
            }
        }
        Ok(())
    }

    fn sleep(&self, is_sending: bool, is_receiving: bool) -> io::Result<()> {
        let mut interests = Vec::new();
        interests.extend(is_sending.then(|| interest(&self.to_next, libc::POLLOUT)));
        interests.extend(is_receiving.then(|| interest(&self.from_previous, libc::POLLIN)));
        wait_for_any(&mut interests, LEASE)
    }
}

/// Of a read or write that had something to move.
fn bytes_moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::other("a neighbour closed its connection")),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        result => result,
    }
}

fn interest(socket: &impl AsRawFd, events: libc::c_short) -> libc::pollfd {
    libc::pollfd { fd: socket.as_raw_fd(), events, revents: 0 }
}

fn wait_for_any(interests: &mut [libc::pollfd], timeout: Duration) -> io::Result<()> {
    let deadline = Instant::now() + timeout;
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let milliseconds = libc::c_int::try_from(left.as_millis()).unwrap_or(libc::c_int::MAX);
        let count = interests.len() as libc::nfds_t;
        // SAFETY: the list has that many entries, and is ours for the call.
        match unsafe { libc::poll(interests.as_mut_ptr(), count, milliseconds) } {
            0 => return Err(ErrorKind::TimedOut.into()),
            1.. => return Ok(()),
            _ => {
                let error = io::Error::last_os_error();
                if error.kind() != ErrorKind::Interrupted {
                    return Err(error);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEADLINE: Duration = Duration::from_secs(30);

    fn listener() -> (DataListener, SocketAddr) {
        let listener = DataListener::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.0.local_addr().unwrap();
        (listener, address)
    }

    /// What each of two ranks makes of its ring.
    fn on_two_ranks<T: Send>(rank: impl Fn(u8, DataRing) -> T + Sync) -> [T; 2] {
        let ((first, first_address), (second, second_address)) = (listener(), listener());
        thread::scope(|scope| {
            let other = scope.spawn(|| rank(1, second.connect(first_address, DEADLINE).unwrap()));
            [rank(0, first.connect(second_address, DEADLINE).unwrap()), other.join().unwrap()]
        })
    }

    #[test]
    fn both_ranks_send_more_than_the_sockets_hold() {
        on_two_ranks(|rank, ring| {
            for (tag, length) in [0, 1, 16 << 20, 5].into_iter().enumerate() {
                let bytes_of = |rank| [rank, 7, 9].repeat(length);
                let mut incoming = vec![2; 3 * length];
                ring.exchange(tag as u64, &bytes_of(rank), &mut incoming).unwrap();
                assert!(incoming == bytes_of(1 - rank));
            }
        });
    }

    #[test]
    fn ranks_that_disagree_both_fail_and_go_on_failing() {
        for (tags, lengths) in [([1, 2], [4, 4]), ([1, 1], [4, 400])] {
            let errors = on_two_ranks(|rank, ring| {
                let mut incoming = vec![0; lengths[rank as usize]];
                let error = ring.exchange(tags[rank as usize], &incoming.clone(), &mut incoming);
                assert!(ring.exchange(3, &[], &mut []).is_err());
                error.unwrap_err().to_string()
            });
            assert!(errors.iter().any(|error| error.contains("another sum")), "{errors:?}");
        }
    }

    #[test]
    fn a_rank_that_leaves_ends_the_wait() {
        let [error, _] = on_two_ranks(|rank, ring| {
            thread::sleep(10 * SPIN_TIME * rank.into());
            (rank == 0).then(|| ring.exchange(0, &[1], &mut [0]).unwrap_err().to_string())
        });
        assert!(error.unwrap().starts_with("a sum over the ranks failed"));
    }

    #[test]
    fn a_rank_that_never_connects_is_given_up() {
        let ((own, _), (_next, address)) = (listener(), listener());
        let error = own.connect(address, Duration::from_millis(50)).err().unwrap();
        assert!(error.to_string().contains("timed out"), "{error}");
    }
}
