//! NFSv3 locks, with Linux as the client.
