"""The table of modes, and the plugin that gives any module one."""
