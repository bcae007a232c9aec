//! This crate has stand-ins for the services that Muster talks to. They follow those services' documented
//! behaviour and share no code with Muster, so that they refuse what the real ones refuse.

#[cfg(feature = "servers")]
pub mod aws;
pub mod cluster;
pub mod faults;
pub mod forge;
pub mod images;
#[cfg(feature = "servers")]
pub mod serve;

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
