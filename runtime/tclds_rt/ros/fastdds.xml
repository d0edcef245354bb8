<?xml version="1.0" encoding="UTF-8"?>
<!-- The node's default Fast DDS profile. It keeps the built-in transports, so the same hosts remain reachable. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <participant profile_name="tclds" is_default_profile="true">
    <rtps>
      <!-- Use UDP: the receiver sizes a socket buffer, but the camera sizes shared memory, at less than one frame. -->
      <defaultUnicastLocatorList>
        <locator><udpv4/></locator>
      </defaultUnicastLocatorList>
      <listenSocketBufferSize>16777216</listenSocketBufferSize>
    </rtps>
  </participant>
</profiles>
