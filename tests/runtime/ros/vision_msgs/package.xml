<?xml version="1.0"?>
<package format="3">
  <name>vision_msgs</name>
  <version>0.0.0</version>
  <description>For the tests only: the messages that the node uses, with the fields of vision_msgs 4.</description>
  <maintainer email="nobody@example.invalid">tclds</maintainer>
  <license>Not distributed</license>
  <member_of_group>rosidl_interface_packages</member_of_group>
</package>
