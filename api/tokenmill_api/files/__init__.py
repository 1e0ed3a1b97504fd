"""The bytes of files: uploads, downloads, and the storage that holds them."""
