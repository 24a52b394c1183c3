//! The relays through which nodes reach each other, and which can cut one off.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[derive(Default, Clone)]
pub struct Network {
    isolated: Arc<Mutex<HashSet<IpAddr>>>,
}

/// The middle of some loopback addresses that no other cluster has, in this process or another, while the socket lives.
pub fn claim_subnet() -> ([u8; 2], TcpListener) {
    let mut subnets = (1..=254).flat_map(|high| (0..=255).map(move |low| [high, low]));
    let claim = |[high, low]: [u8; 2]| TcpListener::bind((Ipv4Addr::new(127, high, low, 254), super::RELAY_PORT));
    subnets.find_map(|subnet| Some((subnet, claim(subnet).ok()?))).expect("a subnet is free")
}

impl Network {
    /// What is sent to or from an isolated address is held back, and arrives when the network heals.
    pub fn isolate(&self, ip: Ipv4Addr) {
        self.isolated.lock().unwrap().insert(ip.into());
    }

    pub fn heal(&self) {
        self.isolated.lock().unwrap().clear();
    }

    pub fn relay(&self, ip: Ipv4Addr, from_port: u16, to_port: u16) {
        let listener = TcpListener::bind((ip, from_port)).unwrap();
        let network = self.clone();
        std::thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                let (Ok(node), Ok(source)) = (TcpStream::connect((ip, to_port)), caller.peer_addr()) else { continue };
                for (from, to) in [(&caller, &node), (&node, &caller)] {
                    let network = network.clone();
                    let from = from.try_clone().unwrap();
                    let to = to.try_clone().unwrap();
                    std::thread::spawn(move || network.pump(from, to, [source.ip(), ip.into()]));
                }
            }
        });
    }

    fn pump(&self, mut from: TcpStream, mut to: TcpStream, ends: [IpAddr; 2]) {
        let mut buffer = vec![0; 1 << 16];
        _ = to.set_nodelay(true);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            while ends.iter().any(|end| self.isolated.lock().unwrap().contains(end)) {
                std::thread::sleep(Duration::from_millis(10));
            }
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        _ = to.shutdown(Shutdown::Both);
    }
}
